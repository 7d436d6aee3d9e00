"""Remote procedure calls: an `RpcClient` calls the methods of an `RpcServer` in a child process or a Ray actor."""
