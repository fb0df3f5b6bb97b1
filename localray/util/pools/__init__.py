"""What the pool, the executor and the backends share. It uses only API that Ray has too."""
