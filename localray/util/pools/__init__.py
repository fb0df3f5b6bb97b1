"""The pools of actors and tasks that the libraries share. They use only API that Ray has too."""
