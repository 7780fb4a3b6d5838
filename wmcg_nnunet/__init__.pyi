# The only list of exports. Type checkers, editors and griffe read it, and `__init__.py` parses it on first use.
from wmcg_nnunet.bases.options import BasisOptions as BasisOptions
from wmcg_nnunet.datasets.custom.run import convert_custom as convert_custom
from wmcg_nnunet.inference.batch import predict_files as predict_files
from wmcg_nnunet.inference.predictor import Predictor as Predictor
from wmcg_nnunet.inference.review.schema import LabelReview as LabelReview
from wmcg_nnunet.inference.review.schema import Review as Review
from wmcg_nnunet.layers.bispectral import BispectralConv3d as BispectralConv3d
from wmcg_nnunet.layers.conversion import extend_bases as extend_bases
from wmcg_nnunet.layers.conversion import to_plain as to_plain
from wmcg_nnunet.layers.conversion import to_wmcg as to_wmcg
from wmcg_nnunet.layers.deformable import DeformableConv3d as DeformableConv3d
from wmcg_nnunet.layers.reparameterized import RepConv3d as RepConv3d
from wmcg_nnunet.layers.steerable import SE3Conv3d as SE3Conv3d
from wmcg_nnunet.layers.wmcg import WMCGConv3d as WMCGConv3d
from wmcg_nnunet.layers.wmcg import WMCGConvTranspose3d as WMCGConvTranspose3d
from wmcg_nnunet.network_architectures.bispectral_unet import BispectralUNet as BispectralUNet
from wmcg_nnunet.network_architectures.mednext import MedNeXt as MedNeXt
from wmcg_nnunet.network_architectures.mednext import create_mednext as create_mednext
from wmcg_nnunet.ops.host_memory import release_memory as release_memory

__version__: str
