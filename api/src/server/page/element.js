/** Makes an element named like `div.card`. Strings among its children are always text. */
export function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.classList.add(...classes);
  children.flat().forEach((child) => made.append(child));
  return made;
}

/** Replaces only the children that differ, so that a selection in the others survives. */
export function update(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}
