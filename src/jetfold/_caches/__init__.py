"""What is kept between calls, and the guards that say when it may be used."""
