"""What a trial of Tune and a run of Train have in common, such as checkpoints and reports."""
