"""From users' files to a client store, and from the store to cohorts."""
