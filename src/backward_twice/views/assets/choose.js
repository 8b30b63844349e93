/* The click on an answer's button. Every front end then shows the cell to copy. */
const [details, insert, fill] = [...this.parentElement.children].slice(-3);
const own = this.closest('.jp-Cell');
/* Colab asks the kernel for a scratch cell. */
window.google?.colab?.kernel.invokeFunction('backward_twice.choose', [this.value], {});
/* JupyterLab runs the command that a clicked element names. A new cell gets its editor a little later. */
const below = own?.nextElementSibling;
if (own?.matches('.jp-mod-active')) insert.click();
let tries = 0;
const timer = setInterval(() => {
  const cell = own?.nextElementSibling;
  const isNew = cell !== below && cell?.matches('.jp-mod-active');
  const isReady = isNew && cell.querySelector('.cm-content')?.textContent === '';
  if (isReady) fill.click();
  else if (own && ++tries < 40) return;
  else details.open = true;
  clearInterval(timer);
}, 50);
