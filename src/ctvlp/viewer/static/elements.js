export const $ = (id) => document.getElementById(id);

/** A new element. Strings among the children become text nodes, so a report or a file name is never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** Mark the buttons under `parent` for which `isCurrent` holds, and no others. */
export function markCurrent(parent, isCurrent) {
  for (const button of parent.querySelectorAll("button")) button.ariaCurrent = String(isCurrent(button));
}
