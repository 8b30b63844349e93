/* On a phone the contents list is a dialog, which would stay over the section that was chosen. */
document.addEventListener("click", (event) => event.target.closest("dialog a[href^='#']")?.closest("dialog").close());

/* A diff cannot be pasted into a program, so its copy button gives the code after the edit. */
document.addEventListener("click", (event) => {
  const button = event.target.closest(".highlight-diff .copybtn");
  if (!button || button.parentElement.querySelector(".after-the-edit")) return;
  const diff = button.parentElement.querySelector("pre");
  const after = diff.parentElement.appendChild(document.createElement("pre"));
  Object.assign(after, { id: `${diff.id}-after`, className: "after-the-edit", hidden: true });
  after.textContent = diff.textContent.replace(/^-.*\n/gm, "").replace(/^[+ ]/gm, "");
  button.dataset.clipboardTarget = `#${after.id}`;
}, true);

/* What follows a question is folded. A choice opens it. */
document.addEventListener("input", (event) => {
  const question = event.target.closest(".bt-widget[data-kind=question]");
  const answer = question?.closest(".cell")?.nextElementSibling;
  if (answer?.matches("details.answer")) answer.open = true;
});

/* A reader who follows a link or a search hit to a section has come for its text. The contents
   list is for reading in order, so it leaves the answers folded. */
const showAnswersAt = (hash) => {
  const section = document.getElementById(hash.slice(1));
  for (const answer of section?.querySelectorAll("details.answer") ?? []) {
    if (answer.closest("section") === section) answer.open = true;
  }
};
document.addEventListener("DOMContentLoaded", () => showAnswersAt(location.hash));
document.addEventListener("click", (event) => {
  const link = event.target.closest(".bd-article a[href^='#']");
  if (link) showAnswersAt(link.hash);
});

/* For a browser that cannot open them with the style sheet's rule for print. */
addEventListener("beforeprint", () => {
  for (const answer of document.querySelectorAll("details.answer:not([open]), .bt-poster details:not([open])")) {
    answer.open = true;
    addEventListener("afterprint", () => { answer.open = false; }, { once: true });
  }
});

/* A browser downloads nothing from a file on the same computer, and would show the notebook's JSON. */
document.addEventListener("DOMContentLoaded", () => {
  if (location.protocol !== "file:") return;
  for (const link of document.querySelectorAll("a[download][href$='.ipynb']")) {
    const place = Object.assign(document.createElement("span"), { className: "on-this-computer" });
    const path = decodeURIComponent(link.pathname).replace(/^\/(?=[A-Za-z]:)/, "");
    place.append("The notebook is on this computer: ", Object.assign(document.createElement("code"), { textContent: path }), ".");
    link.replaceWith(place);
  }
});
