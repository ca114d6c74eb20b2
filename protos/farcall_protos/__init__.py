"""The farcall protocol: its .proto files and the code generated from them."""
