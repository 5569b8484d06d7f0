"""What every process uses: its own state, the deployment, and the replies between processes."""
