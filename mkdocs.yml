site_name: Tinsmith
site_description: Reinforcement learning and fine-tuning for language models on your own hardware.
site_dir: build/docs
dev_addr: 127.0.0.1:8002 # `tinsmith serve` has 8000, and the dashboard 8001
strict: true
use_directory_urls: false # so that the pages also open from a disk
hooks: [manual/outside.py]
watch: [README.md, examples]

plugins:
  - search:
      separator: '[\s\-._=/]+' # so that `staleness` finds `max_staleness`

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # it would come from another host
  icon:
    logo: material/anvil
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.top, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      accent: deep orange
      toggle: { icon: material/weather-night, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      accent: deep orange
      toggle: { icon: material/weather-sunny, name: Switch to the light theme }
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # a git host's anchors

nav:
  - Start:
      - Overview: index.md
      - Your own data: own-data.md
      - Rewards, environments, agents: extending.md
      - From hosted Tinker: from-tinker.md
      - From SkyRL: from-skyrl.md
  - Guides:
      - Training: training.md
      - Checking a run: check.md
      - 4-bit bases: quantization.md
      - The dashboard: dashboard.md
      - Running the server: server.md
      - Training on a server: remote.md
      - The cookbook: cookbook.md
      - Export: export.md
      - A checkpoint's files: checkpoint-files.md
      - Agents:
          - Tools: agents.md
          - Your own harness: harnesses.md
          - mini-swe-agent: miniswe.md
          - Harbor: harbor.md
          - Advisors: advisor.md
      - Operations:
          - A server for a team: operations.md
          - Storage: storage.md
          - Crashes and restarts: durability.md
      - Scaling:
          - Which backend: scaling.md
          - On a GPU: gpu.md
          - Ray: cluster.md
          - FSDP: fsdp.md
          - Megatron: megatron.md
          - vLLM: vllm.md
          - JAX: jax.md
  - Reference:
      - Settings: settings.md
      - Data: data.md
      - Environments: environments.md
      - Code, SQL and the sandbox: sandbox.md
      - Rollouts: rollouts.md
      - Algorithms: algorithms.md
      - Models: models.md
      - The Tinker API: tinker.md
      - The OpenAI API: openai.md
      - Performance: performance.md
  - Contributing:
      - Working on it: contributing.md
      - Architecture: architecture.md
