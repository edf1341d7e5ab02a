"""NeuCLIP, contrastive training with learnt normalizers. `_method` has the rule."""
