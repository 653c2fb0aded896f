"""Operations that combine the entries along an axis."""
