"""Operations that make entries or move them, and compute nothing."""
