"""What several experiments share: a trained model, cached inputs and test integrands."""
