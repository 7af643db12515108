"""The web pages that `farm serve` shows at /. They are rendered on the server, and nothing is built or bundled.

A page is a module in `pages/` and a Jinja template in `templates/`, and takes its data from `farm.inspection`. Start at
`app`. `rendering` and `static/updates.js` keep an open page up to date.

A new page needs a router in `app`, and the first part of its path in the list in `api.rest.access`.
"""
