from web.console import navigation

navigation.add(
    "", 10, "Overview", icon="dashboard", url_name="admin:index", permission="appliance.view_job"
)
