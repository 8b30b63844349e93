/* Sphinx's search wants every word of a query on a page, which a pasted message with its own sizes
   and paths never gives. This ranks sections by the words and pairs of words that they share with
   the query, by BM25. */
(() => {
  const MAX_RESULTS = 12;
  const EXCERPT_LENGTH = 260;
  const stemmer = new Stemmer();

  const termsOf = (text) => {
    const words = (text.toLowerCase().match(/[a-z]+/g) ?? []).map((word) => stemmer.stemWord(word));
    return [...words, ...words.slice(1).map((word, index) => `${words[index]} ${word}`)];
  };

  /* From 0 to 1. A heading that is little more than the query names the section that was meant. */
  const likeness = (heading, wanted) => {
    const terms = new Set(termsOf(heading.split(": ")[0])); /* "GAN: ..." is about GANs */
    const shared = wanted.filter((term) => terms.has(term)).length;
    return shared / Math.sqrt(wanted.length * terms.size || 1);
  };

  const ranked = (query) => {
    const wanted = [...new Set(termsOf(query))];
    const counted = SECTIONS.map((section) => {
      /* A heading says more about a section than a sentence does. */
      const terms = [section.title, section.title, section.page, ...section.texts].flatMap(termsOf);
      const counts = new Map();
      for (const term of terms) counts.set(term, (counts.get(term) ?? 0) + 1);
      return { section, counts, length: terms.length };
    });
    const usualLength = counted.reduce((sum, each) => sum + each.length, 0) / counted.length;
    const rarity = wanted.map((term) =>
      Math.log(1 + counted.length / (0.5 + counted.filter((each) => each.counts.has(term)).length)));
    return counted.map(({ section, counts, length }) => {
      const damping = 1.2 * (0.5 + 0.5 * length / usualLength);
      const weights = wanted.map((term) => counts.get(term) ?? 0).map((count) => count / (count + damping));
      const shared = weights.reduce((sum, weight, index) => sum + weight * rarity[index], 0);
      return { section, score: shared * section.weight * (1 + likeness(section.title, wanted)) };
    }).filter((each) => each.score > 0).sort((a, b) => b.score - a.score);
  };

  const excerpt = (section, query) => {
    const wanted = new Set(termsOf(query));
    const shared = (text) => new Set(termsOf(text).filter((term) => wanted.has(term))).size;
    const best = section.texts.reduce((a, b) => (shared(b) > shared(a) ? b : a));
    return best.length > EXCERPT_LENGTH ? `${best.slice(0, EXCERPT_LENGTH)}…` : best;
  };

  Search.query = (query) => {
    const all = ranked(query);
    const found = all.filter((each) => each.score > all[0].score / 3).slice(0, MAX_RESULTS);
    for (const { section } of found) {
      const item = Search.output.appendChild(document.createElement("li"));
      const link = item.appendChild(document.createElement("a"));
      link.href = section.address;
      link.textContent = section.title === section.page ? section.page : `${section.page} › ${section.title}`;
      const context = item.appendChild(document.createElement("p"));
      context.className = "context";
      context.textContent = excerpt(section, query);
    }
    Search.stopPulse();
    Search.title.textContent = "Search results";
    Search.status.textContent = found.length ? "The best match is first." : "No page has these words.";
  };
})();
