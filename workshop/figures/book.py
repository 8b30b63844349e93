"""Where the room finds the book afterwards."""

from markupsafe import Markup

from tools.book.address import Address

_address = Address.find()
_target = _address.site if _address else "site/book/index.html"
link = Markup('<a href="{0}">{0}</a>{1}').format(
    _target, "" if _address else ", in the workshop's folder"
)
