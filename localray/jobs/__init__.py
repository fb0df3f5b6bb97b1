"""The job server, which runs the commands that `job_submission` sends. Nothing here is public.

client ── cluster's protocol ──▶ control ──▶ api ─▶ manager ─▶ attempt ─▶ supervisor (an actor)
client ── HTTP ──▶ rest ────────────┘                 ├─ queue             └─ the entrypoint
                                                      └─ history
"""
