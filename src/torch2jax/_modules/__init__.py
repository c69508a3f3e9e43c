"""`wrap_module`: an `nn.Module` as a pure function of its weights."""
