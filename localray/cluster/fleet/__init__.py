"""Starts a cluster on many hosts from one place, through ssh or Slurm.

    launcher ── ssh or srun ──▶ agent ──▶ the head, or a node           one agent to a host

They exchange lines of JSON on the agent's stdin and stdout. The end of its stdin tells an agent to
undo what it has done, so nothing is left however the launcher fails.
"""
