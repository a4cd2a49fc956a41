"""The handlers of links and link requests, and what transfers ask of a link."""
