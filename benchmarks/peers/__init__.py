"""The benchmarked models, implemented as users of other libraries would write them."""
