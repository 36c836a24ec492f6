"""Takes batches from the host to a GPU, on a stream of their own, while the model computes."""

import torch

from sennit.batch import Batch


class CudaTransfer:
    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream = torch.cuda.Stream(self.device)

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0, and would open a context there, of about 500 MB for each rank."""
        torch.cuda.set_device(self.device)

    def send(self, batch: Batch) -> Batch:
        """Copies a batch to the device. Only the calling thread waits for it, and not for the model's work."""
        with torch.cuda.stream(self._stream):
            batch = batch.pin_memory().to(self.device, non_blocking=True)
        self._stream.synchronize()
        return batch

    def receive(self, batch: Batch) -> None:
        """Keeps the batch's memory from being used again until the calling thread's stream is done with it."""
        for tensor in batch.values():
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(torch.cuda.current_stream(self.device))
