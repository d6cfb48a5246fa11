"""What every part uses: errors, files, number formats, requests, and the readers of users' files."""
