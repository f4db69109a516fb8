"""What `make lab` adds to your own Jupyter settings."""

from jupyter_server.base.handlers import AuthenticatedFileHandler

USE_A_TAB = """<!doctype html><body style="font: 16px/1.5 sans-serif; margin: 2em">
<p>JupyterLab's viewer cannot follow this link. In its list of files, right-click
<code>reports/index.html</code>, and choose <b>Open in New Browser Tab</b>.</p>"""


class ReportFiles(AuthenticatedFileHandler):
    """Lets a reader follow the links of the report, and download from it.

    Jupyter serves a page in a sandbox, from which the browser names no referrer, and then refuses
    requests without one. That check keeps other sites from loading your files as scripts or images.
    Following a link gives another site nothing to read. The login and the sandbox stay in force.
    """

    @property
    def is_in_report(self):
        path = self.path_args[0] if self.path_args else ""
        return path.startswith("reports/") and ".." not in path.split("/")

    @property
    def content_security_policy(self):
        policy = super().content_security_policy  # which ends with the sandbox's permissions
        return f"{policy} allow-downloads" if "/files/reports/" in self.request.path else policy

    def redirect(self, url, *args, **kwargs):
        """From a sandbox inside Lab's viewer, the browser sends no cookie, so no login can help."""
        is_framed = self.request.headers.get("Sec-Fetch-Dest") == "iframe"
        if is_framed and self.is_in_report and not self.current_user:
            self.set_status(403)
            self.finish(USE_A_TAB)
        else:
            super().redirect(url, *args, **kwargs)

    def check_xsrf_cookie(self):
        follows_a_link = self.request.headers.get("Sec-Fetch-Mode") == "navigate"
        if not (follows_a_link and self.request.method == "GET" and self.is_in_report):
            super().check_xsrf_cookie()


# The Launcher starts a terminal in the folder that is open, which at first is notebooks/, but the
# tour's commands are for the top of the checkout. A login shell would take .venv/bin off the PATH.
TERMINAL = """
[ "$(pwd -P)" = "$(cd "$JUPYTER_SERVER_ROOT/notebooks" && pwd -P)" ] && cd ..
exec "${SHELL:-sh}"
"""

config = get_config()  # noqa: F821 (Jupyter provides it)
config.ContentsManager.files_handler_class = ReportFiles
config.ServerApp.terminado_settings = {"shell_command": ["sh", "-c", TERMINAL]}
