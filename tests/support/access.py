"""What the API server allows now. Its authorizer learns of a new role or binding a little late."""

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


def account_may(admin, account, verb, resource, **attributes):
    """`account` is a ServiceAccount, as NAMESPACE:NAME."""
    spec = {
        "user": f"system:serviceaccount:{account}",
        "groups": ["system:authenticated"],
        "resourceAttributes": {"verb": verb, "resource": resource, **attributes},
    }
    return admin.create(_REVIEWS, {"spec": spec})["status"]["allowed"]
