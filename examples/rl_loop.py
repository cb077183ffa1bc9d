"""An RL loop on the official SDK, which teaches a model to keep its answers short.

Start `tinsmith serve --base-model HuggingFaceTB/SmolLM2-135M-Instruct`, and set the two variables
that it prints.
"""

import statistics

import tinker

QUESTIONS = [
    "What is the capital of France?",
    "What is 2 + 3?",
    "What colour is grass?",
    "Is fire hot?",
]
MAX_TOKENS = 32

with tinker.ServiceClient() as service:
    trainer = service.create_lora_training_client(
        "HuggingFaceTB/SmolLM2-135M-Instruct", rank=16, seed=0
    ).result()
    tokenizer = trainer.get_tokenizer()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    for step in range(8):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        params = tinker.SamplingParams(max_tokens=MAX_TOKENS, seed=step)
        futures = [
            sampler.sample(tinker.ModelInput.from_ints(prompt), 8, params) for prompt in prompts
        ]

        data = []
        mean_rewards = []
        for prompt, future in zip(prompts, futures, strict=True):
            group = future.result().sequences
            rewards = [1 - len(sample.tokens) / MAX_TOKENS for sample in group]
            mean_rewards.append(statistics.mean(rewards))
            # The loss has an entry for each position, and the prompt's entries are zero.
            prompt_zeros = [0.0] * (len(prompt) - 1)
            for sample, reward in zip(group, rewards, strict=True):
                tokens = prompt + sample.tokens
                inputs = {
                    "target_tokens": tokens[1:],
                    "logprobs": prompt_zeros + sample.logprobs,
                    "advantages": prompt_zeros + [reward - mean_rewards[-1]] * len(sample.tokens),
                }
                data.append(
                    tinker.Datum(
                        model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs
                    )
                )

        forward_backward = trainer.forward_backward(data, "importance_sampling")
        optim_step = trainer.optim_step(tinker.AdamParams(learning_rate=5e-4))
        forward_backward.result()
        optim_step.result()
        print(f"step {step}: reward {statistics.mean(mean_rewards):.2f}")

    print("saved", trainer.save_state("short-answers").result().path)
