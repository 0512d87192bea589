"""Other projects' interfaces over weightcast. Each module imports the framework that it needs."""
