"""Models, optimizers, aggregators and the algorithms made of them. None of it knows Beam."""
