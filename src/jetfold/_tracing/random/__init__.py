"""Random draws that follow PyTorch's stream."""
