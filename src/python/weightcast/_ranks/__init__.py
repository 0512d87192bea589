"""Everything that spans the ranks of a `torch.distributed` group."""
