// This storage belongs to one tab, and outlasts a reload, Back and signing in.
// A browser may refuse it, or have no room. The page then works on without it.

function attempt(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export const load = (key) => attempt((store) => JSON.parse(store.getItem(key)));
export const forget = (key) => attempt((store) => store.removeItem(key));
export const forgetAll = () => attempt((store) => store.clear());

export function save(key, value) {
  // Removing comes first, so that an older value cannot outlive one that did not fit.
  forget(key);
  attempt((store) => store.setItem(key, JSON.stringify(value)));
}
