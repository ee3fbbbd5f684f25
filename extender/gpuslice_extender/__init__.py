"""The kube-scheduler extender and the admission webhook."""
