"""From a call to its launches: descriptions, matchers, plans and the frameworks around them."""
