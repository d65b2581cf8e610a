// Where things are kept in the browser. Servers behind one proxy share an origin, so keys start with the page's path.

/** The server's `--api-prefix`, or nothing. */
const PATH_PREFIX = location.pathname.replace(/\/+$/, "");
const KEY_PREFIX = `hotseat:${PATH_PREFIX}:`;

/** Small values that outlast a reload of this tab only. If the browser refuses to keep them, they are merely lost. */
const tabMemory = {
  get(name) {
    try {
      return sessionStorage.getItem(KEY_PREFIX + name);
    } catch {
      return null;
    }
  },

  set(name, value) {
    try {
      sessionStorage.setItem(KEY_PREFIX + name, value);
    } catch {
      // The page goes on with its own copy.
    }
  },
};
