"""torchvision, torchaudio, timm and Grad-CAM."""

from torchmemlint.knowledge.library import Library, words

LIBRARY = Library(
    words("torchvision torchaudio timm pytorch_grad_cam"),
    hook_adders=r"pytorch_grad_cam\.(\w+\.)?\w*CAM\w*",
    factories=r"torch(vision|audio)\.models\..*|timm\.(models\.)?create_model",
    weightless=r".*(\.transforms|Weights|WeightsEnum|list_models|get_weight|get_model_weights)\b.*",
    meters=r"timm\.utils\.(metrics\.)?AverageMeter",
    module_bases=r"(torchvision|torchaudio|timm)\.models\.(?!.*Weights).*",
)
# The calls among which `hook_adders` are, and the members through which their hooks are removed.
HOOK_ADDERS = "pytorch_grad_cam.*"
RELEASING = words("release activations_and_grads")
# The data sets of small images, by the length of a side; and the transforms that can enlarge one.
_SIDES = {28: words("MNIST FashionMNIST EMNIST KMNIST QMNIST"), 32: words("CIFAR10 CIFAR100 SVHN")}
_IMAGES = {"MNIST": 60_000, "FashionMNIST": 60_000, "KMNIST": 60_000, "CIFAR10": 50_000, "CIFAR100": 50_000}
RESIZING = words("Resize RandomResizedCrop Scale resize interpolate Upsample")


def pixels_in(dataset: str) -> int:
    """0 unless its images are known to be small."""
    package, _, name = dataset.rpartition(".")
    sides = (side for side, names in _SIDES.items() if name in names)
    return next(sides, 0) ** 2 if package.startswith("torchvision.datasets") else 0


def images_in(dataset: str) -> int:
    """In its largest split. 0 unless that is known."""
    package, _, name = dataset.rpartition(".")
    return _IMAGES.get(name, 0) if package.startswith("torchvision.datasets") else 0
