"""Operations that select or place entries by index."""
