Reveal.initialize({
  width: 1280,
  height: 720,
  margin: 0,
  maxScale: 8,
  center: false,
  controls: false,
  display: "flex",
  transition: "none",
  navigationMode: "linear", // some clickers send Up and Down
  hash: true, // counted from 0, because the speaker view opens its own copy by that number
  slideNumber: "c", // it makes G count from 1, as the footer does
  showSlideNumber: "print",
  scrollActivationWidth: null,
  defaultTiming: 60, // it switches on the pace in the speaker view; each slide has its own time
  plugins: [RevealNotes],
});

/* Each slide gets the largest text with which all its frames fit, in the fonts of this computer. */
function fit({ currentSlide }) {
  const stage = currentSlide.querySelector(".stage");
  const overflows = () => [...stage.children].some((frame) => frame.scrollHeight > stage.clientHeight);
  stage.classList.add("measuring");
  for (let size = 34; size >= 26; size -= 1) {
    stage.style.fontSize = `${size}px`;
    if (!overflows()) break;
  }
  stage.classList.remove("measuring");
}
Reveal.on("ready", fit);
Reveal.on("slidechanged", fit);

/* The speaker view tells the pace only by a colour. This adds the words. */
const PACE = `
  .pacing::before { display: block; font-size: 1.5em; font-weight: 700; }
  .pacing.on-track::before { content: "On time"; }
  .pacing.ahead::before { content: "Early"; }
  .pacing.behind::before { content: "Late"; }
  .speaker-controls-notes .value { font-size: 1.05em; }
  .speaker-controls-notes .value p { margin: .5em 0; }`;

addEventListener("message", ({ data, source }) => {
  if (data !== JSON.stringify({ namespace: "reveal-notes", type: "connected" })) return;
  source.document.head.appendChild(source.document.createElement("style")).textContent = PACE;
});
