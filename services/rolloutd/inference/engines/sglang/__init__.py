"""SGLang servers, launched or attached. `engine` has the calls, and `wire` their bodies."""
