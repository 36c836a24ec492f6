"""CUDA's rules, applied to every torch call on CPU tensors that are marked as a GPU's. See pretend_cuda.py."""

import torch
from torch.overrides import TorchFunctionMode

from tests.devices.pretend_gpu import HALF, is_in_backward, is_on_device, storage_of, tensors_in

# From AT_FORALL_FP32 and AT_FORALL_FP32_SET_OPT_DTYPE in ATen/autocast_mode.h.
_RUN_IN_FP32 = set(
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ __rpow__ softplus "  # noqa: SIM905
    "layer_norm rms_norm group_norm cosine_similarity logsumexp interpolate prod softmax log_softmax cumprod cumsum "
    "sum norm normalize linalg_vector_norm".split()
)
_WAITING = set(
    "item tolist __bool__ __int__ __float__ __index__ __format__ __repr__ __contains__ equal allclose is_nonzero "  # noqa: SIM905
    "nonzero argwhere masked_select unique unique_consecutive bincount new_tensor".split()
)
_MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "is_set_to", "expand_as", "view_as", "reshape_as"}


class CudaRules(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if func is torch.Tensor.backward and not (args[1:] or kwargs.get("inputs")):
            return self._backward(args[0], **kwargs)
        if name in ("to", "cuda", "cpu", "type_as") and isinstance(args[0], torch.Tensor):
            return self._move(name, *args, **kwargs)
        if name in _MAY_MIX or name == "_parse_to":
            return func(*args, **kwargs)
        if name == "_flash_attention_forward":
            return gpu.flash_attention(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        is_there = any(map(is_on_device, tensors))
        if name == "pin_memory":
            if is_there:
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        if name == "get_device":
            return gpu.device.index if is_there else -1
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            return self._create(func, name, args, kwargs, is_there)
        return self._run_on_device(func, name, args, kwargs, tensors) if is_there else func(*args, **kwargs)

    def _backward(self, loss, gradient=None, retain_graph=None, create_graph=False, inputs=None):
        gradient = torch.ones_like(loss) if gradient is None else gradient
        with self:  # Hooks and recomputed layers must see the device too.
            run = torch.autograd.graph._engine_run_backward
            run(
                (loss,), (gradient,), bool(retain_graph), create_graph, (), allow_unreachable=True, accumulate_grad=True
            )

    def _create(self, func, name, args, kwargs, is_there):
        if not self._is_gpu(kwargs["device"]):
            return func(*args, **kwargs)
        copies_from_host = name in ("tensor", "as_tensor", "asarray") and not is_there
        if copies_from_host:
            self.gpu.wait("blocking copy to the device")
        result = func(*args, **kwargs | {"device": "cpu"})
        return self.gpu.mark(result.clone() if copies_from_host and name != "tensor" else result)

    def _run_on_device(self, func, name, args, kwargs, tensors):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
        self.gpu.calls[name] += 1
        if name == "copy_":
            crosses = len(tensors) > 1 and is_on_device(args[0]) != is_on_device(args[1])
            if crosses and not (kwargs.get("non_blocking") or any(args[2:]) or is_in_backward()):
                self.gpu.wait("blocking copy")
            return func(*args, **kwargs)
        self._check(name, args, kwargs, tensors)
        if name == "scaled_dot_product_attention":
            self.gpu.record_sdpa(args[0])
        return self.gpu.mark(_autocast(func, name, args, kwargs))

    def _is_gpu(self, device):
        if not isinstance(device, int) and torch.device(device).type != "cuda":
            return False
        if self.gpu.index_of(device) != self.gpu.device.index:
            raise RuntimeError(f"a tensor is made on cuda:{self.gpu.index_of(device)}, not on {self.gpu.device}")
        return True

    def _attribute(self, func, tensor):
        name = getattr(func.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu"):
            # Gradients come from C++ without a mark. Making a tensor on the host during backward is rare.
            is_gradient = is_in_backward() and storage_of(tensor) is not None and tensor.is_floating_point()
            if is_on_device(tensor) or is_gradient:
                return self.gpu.device if name == "device" else name == "is_cuda"
        value = func(tensor)
        return self.gpu.mark(value) if name == "grad" and is_on_device(tensor) else value

    def _move(self, name, tensor, *args, **kwargs):
        was_there, copy = is_on_device(tensor), kwargs.pop("copy", False)
        if name in ("cuda", "cpu"):
            device, dtype, non_blocking, layout = torch.device(name), None, kwargs.get("non_blocking"), None
        else:
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], torch.Tensor) and is_on_device(args[0]):
                device = self.gpu.device
        is_there = was_there if device is None else self._is_gpu(device)
        crosses = was_there != is_there and not (is_in_backward() and is_there)
        if crosses and not non_blocking and (is_there or device.type == "cpu"):
            self.gpu.wait("blocking copy to the " + ("device" if is_there else "host"))
        options = {"memory_format": layout} if layout else {}
        result = tensor.to("cpu" if is_there else device, dtype, copy=copy or crosses, **options)
        return self.gpu.mark(result) if is_there else result

    def _check(self, name, args, kwargs, tensors):
        """Counts the call if its result's shape or value must come to the host, and refuses mixed devices."""
        waits = name in _WAITING or (name == "where" and len(args) + len(kwargs) == 1)
        waits |= name == "repeat_interleave" and len(tensors) > 1 and kwargs.get("output_size") is None
        if name in ("__getitem__", "__setitem__") and is_on_device(args[0]):  # An index may be on the host.
            indices = list(tensors_in(args[1]))
            is_fill = name == "__setitem__" and not isinstance(args[2], torch.Tensor)
            waits |= any(index.ndim and not is_on_device(index) for index in indices)
            waits |= any(index.dtype == torch.bool for index in indices) and not is_fill
            tensors = [] if name == "__getitem__" or not indices else list(tensors_in(args[2:]))
        if waits:
            self.gpu.wait(name)
        for tensor in () if is_in_backward() else tensors:
            if tensor.ndim and not is_on_device(tensor) and storage_of(tensor) is not None:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found cuda:0 and cpu! "
                    f"(in {name}, a host tensor of shape {list(tensor.shape)})"
                )


def _autocast(func, name, args, kwargs):
    """CUDA's autocast is its own list of fp32 operations, and here the CPU's list of those in half precision."""
    if not torch.is_autocast_enabled("cuda"):
        return func(*args, **kwargs)
    if name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
    if name in _RUN_IN_FP32 and kwargs.get("dtype") is None:
        args, kwargs = list(map(_widened, args)), {key: _widened(value) for key, value in kwargs.items()}
    was_enabled, earlier_dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", was_enabled)
        torch.set_autocast_dtype("cpu", earlier_dtype)


def _widened(value):
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF else value
