"""An ordinary Flower app. It knows nothing of fedbus."""
