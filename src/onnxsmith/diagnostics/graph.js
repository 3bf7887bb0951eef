// Searching shows only the steps that match, with the modules that hold them open.
for (const graph of document.querySelectorAll(".graph")) {
  const box = graph.querySelector("input");
  const status = graph.querySelector("output");
  const modules = [...graph.querySelectorAll("details")];
  const steps = [...graph.querySelectorAll(".step")];
  let texts;

  function* holders(step) {
    let module = step.closest("details");
    for (; module; module = module.parentElement.closest("details")) yield module;
  }

  function textOf(step) {
    const path = [...holders(step)].reverse().map((module) => module.dataset.name);
    return `${path.join(".")} ${step.textContent}`.toLowerCase();
  }

  function search() {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    texts ??= steps.map(textOf);
    const holding = new Set();
    let found = 0;
    steps.forEach((step, number) => {
      step.hidden = !words.every((word) => texts[number].includes(word));
      if (step.hidden) return;
      found += 1;
      for (const module of holders(step)) holding.add(module);
    });
    for (const module of modules) {
      module.hidden = words.length > 0 && !holding.has(module);
      module.open = words.length > 0 && holding.has(module);
    }
    status.value = words.length ? `${found} of ${steps.length} nodes` : "";
  }

  box.addEventListener("input", search);
  graph.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link) return;
    if (box.value) {
      box.value = "";
      search();
    }
    for (const module of holders(document.querySelector(link.hash))) module.open = true;
  });
}
