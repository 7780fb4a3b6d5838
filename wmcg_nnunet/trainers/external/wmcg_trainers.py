"""For installs that ignore .pth files: point `nnUNet_extTrainer` at this directory.

nnU-Net removes the modules that it imports from here from `sys.modules`, so this one only re-exports the classes.
"""

from wmcg_nnunet.trainers import __getattr__  # noqa: F401
