"""Where the room finds the book afterwards."""

from markupsafe import Markup

from tools.book.address import Address

_address = Address.find()
link = Markup('<a href="{0}">{0}</a>').format(_address.site if _address else "site/book/index.html")
