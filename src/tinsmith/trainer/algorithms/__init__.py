"""The RL algorithms: from rewards to advantages, and from advantages to a weight update."""
