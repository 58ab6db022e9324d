"""What a generator is: layer records, architectures and folded weights. No torch."""
