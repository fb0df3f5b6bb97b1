"""Shows how an experiment is going: in a terminal, in a log or in a notebook."""

from localray.tune.progress.callback import ProgressCallback as ProgressCallback
from localray.tune.progress.reporters import CLIReporter, JupyterNotebookReporter, ProgressReporter

__all__ = ["CLIReporter", "JupyterNotebookReporter", "ProgressReporter"]
