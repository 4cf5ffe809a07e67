"""Reading a case's image: its files, its channels and its grid."""
