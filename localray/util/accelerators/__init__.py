"""Values for the option `accelerator_type`.

A node finds the types of NVIDIA, AMD and Apple GPUs itself. Any other, such as `A100-40G`, must be
given as its label `ray.io/accelerator-type`.
"""

from localray.util.accelerators.accelerators import *  # noqa: F403
