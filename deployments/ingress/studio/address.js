// What the page shows is in its address, so a reload keeps it and every result has a link.
//
// #job=ID&clip=INDEX&seed=CANDIDATE opens a result, &with=ID compares it with another, and #view=stages is the
// operator's view.

/** @returns {any} */
export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const link = (parts) =>
  `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== undefined))}`;

export const go = (parts) => location.hash = link(parts);
