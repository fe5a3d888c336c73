"""The process group behind the torch.distributed backend. These modules import torch."""
