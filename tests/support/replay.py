"""Access to the rewards in an algorithm's replay buffer, on either API stack."""


def list_reward_arrays(algorithm):
    """Return the buffer's own array or list of rewards for each episode or batch."""
    buffer = algorithm.local_replay_buffer
    if hasattr(buffer, "episodes"):
        return [episode.rewards.data for episode in buffer.episodes]
    return [batch["rewards"] for child in buffer.replay_buffers.values() for batch in child._storage]


def list_rewards(algorithm):
    return [float(reward) for rewards in list_reward_arrays(algorithm) for reward in rewards]
