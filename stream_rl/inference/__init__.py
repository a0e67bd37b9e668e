"""Samplers, which turn token ids into token ids behind one protocol. The key `rollout.engine` picks one."""
